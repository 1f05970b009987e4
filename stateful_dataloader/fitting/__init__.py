"""From a saved state to this loader's checkpoint: checked, dealt out again, or converted from torchdata's."""
