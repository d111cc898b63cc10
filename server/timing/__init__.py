"""How many steps each user gets, and when its work arrives."""
