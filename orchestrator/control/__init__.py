"""Who does what, and when: plans, their scheduler, and a rank's side of the conversation."""
