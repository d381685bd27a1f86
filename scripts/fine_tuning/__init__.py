"""What a few labelled patients add to a shipped model."""
