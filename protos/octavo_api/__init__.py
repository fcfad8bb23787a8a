"""The wire: protos, their stubs, and what both ends of a connection must agree on."""
