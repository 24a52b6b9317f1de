"""Ways to make examples that show a bias. Each returns failed rows too, with their cause."""
