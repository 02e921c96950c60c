"""Whatever the user gave as samples and targets, as the one object that every study takes."""
