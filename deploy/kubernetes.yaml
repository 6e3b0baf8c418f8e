# Needs the Dask operator, the image in a registry (set both `image` lines), and two secrets:
#   kubectl create secret generic dcq-scheduler --from-file certificates/scheduler
#   kubectl create secret generic dcq-worker --from-file certificates/worker
# Then: kubectl apply -f deploy/kubernetes.yaml && kubectl port-forward service/dcq-scheduler 8786 8787
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: dcq
spec:
  scheduler:
    spec:
      securityContext: { runAsNonRoot: true, fsGroup: 1000 }
      containers:
        - name: scheduler
          image: dcq-dask:0.3.0
          args: [dcq-node, /certificates, scheduler]
          ports:
            - { name: tcp-comm, containerPort: 8786, protocol: TCP }
            - { name: http-dashboard, containerPort: 8787, protocol: TCP }
          readinessProbe:
            tcpSocket: { port: tcp-comm }
          resources:
            requests: { cpu: "1", memory: 4Gi }
          volumeMounts:
            - { name: certificates, mountPath: /certificates, readOnly: true }
      volumes:
        - name: certificates
          secret: { secretName: dcq-scheduler, defaultMode: 288 } # 0440
    service:
      type: ClusterIP
      selector: { dask.org/cluster-name: dcq, dask.org/component: scheduler }
      ports:
        - { name: tcp-comm, protocol: TCP, port: 8786, targetPort: tcp-comm }
        # The dashboard listens on the pod's loopback, so only port-forward reaches it.
        - { name: http-dashboard, protocol: TCP, port: 8787, targetPort: http-dashboard }
  worker:
    replicas: 4
    spec:
      securityContext: { runAsNonRoot: true, fsGroup: 1000 }
      containers:
        - name: worker
          image: dcq-dask:0.3.0
          args: [dcq-node, /certificates, worker, $(DASK_SCHEDULER_ADDRESS), --name, $(DASK_WORKER_NAME)]
          env:
            - { name: DASK_SCHEDULER_ADDRESS, value: "tls://dcq-scheduler:8786" } # The operator's is tcp://.
          resources:
            limits: { cpu: "4", memory: 16Gi }
          volumeMounts:
            - { name: certificates, mountPath: /certificates, readOnly: true }
      volumes:
        - name: certificates
          secret: { secretName: dcq-worker, defaultMode: 288 }
