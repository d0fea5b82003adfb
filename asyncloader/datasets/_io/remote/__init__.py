"""Object stores and web servers, through obstore, which is imported at the first request."""
