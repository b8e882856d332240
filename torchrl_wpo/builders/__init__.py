"""Tables from a name in the config to the object that it stands for."""
