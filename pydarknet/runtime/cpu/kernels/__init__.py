"""Our own CPU code: loops over channels-last maps, which LLVM compiles for each kind of layer."""
