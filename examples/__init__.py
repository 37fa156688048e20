"""A package, or the tests would import the `examples` that rax installs in its place."""
