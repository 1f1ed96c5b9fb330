"""Classification with --choices: its quality beside two baselines, and its speed."""
