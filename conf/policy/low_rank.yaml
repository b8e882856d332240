name: low_rank
rank: auto # the directions in which actions vary together; auto is 2, or 1 for a single action
max_condition: 100 # the most by which such a direction is wider than the diagonal alone
