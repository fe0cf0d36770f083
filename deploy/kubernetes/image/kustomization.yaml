# The image that every manifest runs. Put the name that you pushed it under in newName.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
images:
  - name: semel
    newName: registry.example.com/semel
    newTag: 0.3.0
