"""The private linear reward: its features and its scorer, for the teacher, `central` and `synth`. It reads no vote."""
