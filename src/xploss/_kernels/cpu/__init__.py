"""The CPU emitter: explicit vector LLVM IR, compiled by llvmlite and run on a few threads."""
