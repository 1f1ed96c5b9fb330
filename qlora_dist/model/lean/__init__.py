"""Ways of holding less on each device."""
