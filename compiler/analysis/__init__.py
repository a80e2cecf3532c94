"""What each work-item touches: proofs, footprints and certain mistakes, from one set of relations."""
