"""From an adapter to a stand-alone model, with proof that it is the same one."""
