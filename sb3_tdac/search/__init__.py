"""Finding a policy: runs of STAC race for the time, and fresh futures judge the winner."""
