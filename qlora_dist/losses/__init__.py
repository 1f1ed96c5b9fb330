"""The training objectives: from each supervised token's log-probability to a loss."""
