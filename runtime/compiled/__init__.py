"""What the compiler has made of a source, in memory and in the disk cache."""
