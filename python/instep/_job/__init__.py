"""Starting and ending a job, and finding the group of a call."""
