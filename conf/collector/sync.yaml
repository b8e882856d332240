name: sync
workers: 2
