"""One TOML file for each built-in task. A record takes the keys that it omits from its `based_on`."""
