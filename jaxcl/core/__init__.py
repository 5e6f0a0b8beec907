"""What a step carries: the state, the replay buffer, the optimiser and the augmentation."""
