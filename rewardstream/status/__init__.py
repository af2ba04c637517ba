"""`rewardstream status`: each stage of a run, and which of them holds it back."""
