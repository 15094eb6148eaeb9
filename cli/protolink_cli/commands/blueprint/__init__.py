"""`protolink-bus blueprint`."""
