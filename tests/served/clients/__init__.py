"""What clients get from one server, which these files share."""
