LAB_ARM = {"format": "lab", "cameras": ["front"], "state": ["joints"], "action": ["targets"], "fps": 10}
