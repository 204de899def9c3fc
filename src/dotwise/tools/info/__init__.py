"""The answers of `dotwise info`: about this machine, a target, or one dot on a target."""
