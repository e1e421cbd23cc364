"""What both learners share."""
