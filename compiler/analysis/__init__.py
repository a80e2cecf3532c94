"""Which elements each work-item touches, and what follows from that: proofs, footprints and certain mistakes."""
