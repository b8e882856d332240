"""Policy families: what the losses know about each kind of distribution."""
