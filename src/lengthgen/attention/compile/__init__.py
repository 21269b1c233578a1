"""What attention needs in order to run under `torch.compile`."""
