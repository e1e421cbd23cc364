"""Finding a policy: runs of STAC race for the time, and fresh scenarios judge the winner."""
