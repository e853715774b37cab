"""Updates that need more than a rank's own elements: Muon, and any optimizer that takes whole tensors."""
