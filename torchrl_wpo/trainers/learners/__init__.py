"""What each kind of algorithm does with a collected batch."""
