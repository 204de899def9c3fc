"""What `dotwise info` tells: of this machine, of a target, and of one dot on a target."""
