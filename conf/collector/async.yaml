name: async # workers collect during the update, with weights that are a batch old
workers: 2
