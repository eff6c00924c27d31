#!/bin/sh
# Builds the three images for REGISTRY, and packages a chart that uses them. With PUSH=1 it pushes all four.
# docs/deployment.md has the other variables.
set -eu
cd "$(dirname "$0")/.."

fail() { echo "$1" >&2; exit 2; }

registry=${REGISTRY:-}
registry=${registry%/}
chart=deploy/helm/kvrelay
version=$(sed -n 's/^version: //p' $chart/Chart.yaml)
tag=${TAG:-$(sed -n 's/^appVersion: //p' $chart/Chart.yaml)}
builder=${BUILDER:-$(command -v docker || command -v podman || command -v buildah || true)}
out=${OUT_DIR:-dist}

echo "$registry" | grep -Eqx '[A-Za-z0-9][A-Za-z0-9.-]*(:[0-9]+)?(/[a-z0-9][a-z0-9._-]*)*' \
    || fail "name the registry with no scheme, and its path in lower case: REGISTRY=registry.example.com/team"
echo "$tag" | grep -Eqx '[A-Za-z0-9_][A-Za-z0-9._-]{0,127}' || fail "TAG may have only letters, digits and . _ -"
case ${PUSH:-0} in 0 | 1) ;; *) fail "PUSH is 1 or 0" ;; esac
command -v "$builder" >/dev/null || fail "install docker, podman or buildah, or name one with BUILDER="
command -v helm >/dev/null || fail "install helm"

# Podman's and buildah's own format has no health check.
export BUILDAH_FORMAT=docker
build() {
    service=$1
    shift
    "$builder" build "$@" --file "services/$service/Dockerfile" --tag "$registry/kvrelay-$service:$tag" .
}
build registry
build gateway
build worker ${BASE:+--build-arg "BASE=$BASE"} ${EXTRAS:+--build-arg "EXTRAS=$EXTRAS"} \
    ${PIP_EXTRA_INDEX_URL:+--build-arg "PIP_EXTRA_INDEX_URL=$PIP_EXTRA_INDEX_URL"}

copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cp -R $chart/. "$copy"
sed "s|^  prefix: kvrelay\$|  prefix: $registry/kvrelay|" $chart/values.yaml >"$copy/values.yaml"
helm package "$copy" --app-version "$tag" --destination "$out"

if [ "${PUSH:-0}" = 1 ]; then
    for service in registry gateway worker; do
        "$builder" push "$registry/kvrelay-$service:$tag"
    done
    # HELM_PUSH_FLAGS may hold several words.
    helm push "$out/kvrelay-$version.tgz" "oci://$registry" ${HELM_PUSH_FLAGS:-}
else
    echo "Nothing was pushed. To push the images and the chart to $registry, add PUSH=1."
fi
