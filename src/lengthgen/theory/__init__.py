"""What is known without training: the hand-built adder, the NoPE bound and score curves."""
