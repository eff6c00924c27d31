# With a worker image that was built on vllm-ascend's, and the Ascend device plugin.
worker:
  shmSize: 16Gi
  resources:
    requests: {cpu: "8", memory: 32Gi}
    limits: {huawei.com/Ascend910: 1}
  # The group that owns /dev/davinci*, HwHiAiUser.
  supplementalGroups: [1000]
  volumes:
    - {name: driver, hostPath: {path: /usr/local/Ascend/driver}}
    - {name: npu-smi, hostPath: {path: /usr/local/bin/npu-smi}}
    - {name: hccn, hostPath: {path: /etc/hccn.conf}}
  volumeMounts:
    - {name: driver, mountPath: /usr/local/Ascend/driver, readOnly: true}
    - {name: npu-smi, mountPath: /usr/local/bin/npu-smi, readOnly: true}
    - {name: hccn, mountPath: /etc/hccn.conf, readOnly: true}
