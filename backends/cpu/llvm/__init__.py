"""A schedule to LLVM text, with the iterations of each `Lanes` loop as the lanes of vectors."""
