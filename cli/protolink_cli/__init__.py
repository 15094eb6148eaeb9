"""The `protolink-bus` command."""
