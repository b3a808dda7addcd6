# The agent's namespace and identity. Its one right is to follow pods, for their labels.
apiVersion: v1
kind: Namespace
metadata:
  name: stackslice
  labels:
    # No other level admits hostPID or hostPath.
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: stackslice
  namespace: stackslice
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: stackslice
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: stackslice
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: stackslice
subjects:
  - kind: ServiceAccount
    name: stackslice
    namespace: stackslice
