"""The parts that STAC and TDAC share."""
