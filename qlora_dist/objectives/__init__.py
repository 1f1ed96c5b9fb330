"""What a run minimises: from each supervised token's log-probability to a loss."""
