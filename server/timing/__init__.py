"""How many steps each user gets, and when its update arrives."""
