"""IR to code, behind one small device interface."""
