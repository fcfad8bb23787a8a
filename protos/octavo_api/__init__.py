"""The protos, their stubs, and the code that Octavo's services and clients must agree on."""
