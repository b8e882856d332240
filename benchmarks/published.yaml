# Mean returns at 100,000 frames, from the results/ folders of the GitHub repositories
# DAVIAN-Robotics/SimbaV2 and danielpalenicek/xqc.
SAC: {HalfCheetah-v4: 6156, Hopper-v4: 1103, Walker2d-v4: 690, Ant-v4: 747, Humanoid-v4: 632}
SimbaV2: {HalfCheetah-v4: 7328, Hopper-v4: 2821, Walker2d-v4: 3023, Ant-v4: 3881, Humanoid-v4: 1329}
CrossQ: {HalfCheetah-v4: 8112, Hopper-v4: 2764, Walker2d-v4: 3914, Ant-v4: 2299, Humanoid-v4: 2603}
XQC: {HalfCheetah-v4: 8597, Hopper-v4: 2828, Walker2d-v4: 3612, Ant-v4: 3018, Humanoid-v4: 3265}
