"""What more than one kind's controller uses."""
