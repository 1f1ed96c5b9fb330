"""The commands: parse, call, print. Heavy libraries are imported only once the settings are good."""
