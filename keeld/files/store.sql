-- Makes a file of a blob that is whole. If the tenant has these bytes already, that file takes the
-- new name and type. `status` is `stored`, `incomplete`, `erasing`, or `full` if it would pass
-- `most_bytes`.
CREATE FUNCTION code.finish_file(
    new keeld.files, most_bytes bigint, uploader text, is_transient boolean,
    OUT status text, OUT file keeld.files
) LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM keeld.blobs WHERE blob = new.blob FOR UPDATE;
    IF NOT FOUND OR new.size <> (
        SELECT coalesce(sum(octet_length(data)), 0) FROM keeld.chunks WHERE blob = new.blob
    ) THEN
        status := 'incomplete';
        RETURN;
    END IF;
    IF code.is_being_erased(new.tenant, uploader) THEN
        status := 'erasing';
        RETURN;
    END IF;
    IF most_bytes > 0 THEN
        PERFORM pg_advisory_xact_lock(1801807214, hashtext(new.tenant::text));
        IF NOT EXISTS (SELECT FROM keeld.files WHERE tenant = new.tenant AND id = new.id)
            AND new.size + (SELECT coalesce(sum(size), 0) FROM keeld.files WHERE tenant = new.tenant)
                > most_bytes
        THEN
            status := 'full';
            RETURN;
        END IF;
    END IF;
    INSERT INTO keeld.files AS f SELECT new.*
    ON CONFLICT (tenant, id) DO UPDATE SET name = excluded.name, mime = excluded.mime
    RETURNING f.* INTO file;
    UPDATE keeld.blobs SET expires_at = NULL WHERE blob = new.blob AND blob = file.blob AND NOT is_transient;
    INSERT INTO keeld.user_files SELECT file.blob, file.tenant, uploader WHERE uploader IS NOT NULL
    ON CONFLICT DO NOTHING;
    status := 'stored';
END $$;

-- With no user, any file passes.
CREATE FUNCTION code.is_uploaded_by(file_blob uuid, uploader text) RETURNS boolean LANGUAGE sql STABLE
RETURN uploader IS NULL
    OR EXISTS (SELECT FROM keeld.user_files WHERE blob = file_blob AND user_name = uploader);

CREATE FUNCTION code.purge_owner_files(owner uuid, end_user text) RETURNS bigint LANGUAGE sql AS $$
    WITH gone AS (
        DELETE FROM keeld.blobs WHERE blob = ANY(ARRAY(
            (SELECT blob FROM keeld.user_files WHERE tenant = owner AND user_name = end_user LIMIT 10)
            UNION ALL
            (SELECT blob FROM keeld.files WHERE tenant = owner AND end_user = '' LIMIT 10)
        ))
        RETURNING 1
    )
    SELECT count(*) FROM gone
$$;

-- name: begin_blob
INSERT INTO keeld.blobs (blob, expires_at) VALUES ($1, now() + $2::interval);

-- name: add_chunk
-- No chunk waits for the disk: `finish_file` waits for them all, and notices one that a crash lost.
INSERT INTO keeld.chunks (blob, start, data)
SELECT blob, $2, $3 FROM keeld.blobs WHERE blob = $1 FOR KEY SHARE
RETURNING set_config('synchronous_commit', 'off', true);

-- name: finish_file
SELECT status, (file).id, (file).blob, (file).size, (file).sha256, (file).mime, (file).name,
       (file).created_at
FROM code.finish_file(ROW($1::uuid, $2::uuid, $3::uuid, $4::bigint, $5::bytea, $6::text, $7::text, now()), $8, $9, $10);

-- name: measure_files
-- The bytes of all of a tenant's files, and of the largest.
SELECT coalesce(sum(size), 0)::bigint, coalesce(max(size), 0) FROM keeld.files WHERE tenant = $1;

-- name: discard_blob
DELETE FROM keeld.blobs WHERE blob = $1 AND expires_at IS NOT NULL;

-- name: renew_blobs
UPDATE keeld.blobs SET expires_at = now() + $2::interval
WHERE blob = ANY($1) AND expires_at IS NOT NULL;

-- name: sweep_blob
DELETE FROM keeld.blobs
WHERE blob = (SELECT blob FROM keeld.blobs WHERE expires_at < now() LIMIT 1 FOR UPDATE SKIP LOCKED)
RETURNING blob;

-- name: find_files
SELECT id, blob, size, sha256, mime, name, created_at
FROM keeld.files WHERE tenant = $1 AND id = ANY($2) AND code.is_uploaded_by(blob, $3);

-- name: read_chunk
-- From offset $2 to the end of the chunk that holds it, and $3 bytes at most.
SELECT substring(data FROM ($2 - start + 1)::integer FOR $3)
FROM keeld.chunks WHERE blob = $1 AND start <= $2
ORDER BY start DESC LIMIT 1;

-- name: add_conversion
-- Adds nothing if the file has been deleted meanwhile, or another node was quicker.
INSERT INTO keeld.conversions (blob, version, content, image)
SELECT blob, $2, $3, $4 FROM keeld.blobs WHERE blob = $1 FOR KEY SHARE
ON CONFLICT DO NOTHING;

-- name: read_converted_content
SELECT content FROM keeld.conversions WHERE blob = $1 AND version = $2;

-- name: read_converted_image
SELECT image FROM keeld.conversions WHERE blob = $1 AND version = $2;

-- name: delete_file
DELETE FROM keeld.blobs b USING keeld.files f
WHERE f.tenant = $1 AND f.id = $2 AND b.blob = f.blob AND code.is_uploaded_by(f.blob, $3)
RETURNING b.blob;

-- name: inputs_naming_file
-- A user's inputs that seem to attach a file. A schema in an input could hold the same text.
SELECT e.payload FROM keeld.sessions s, LATERAL (
    SELECT payload FROM keeld.events
    WHERE sid = s.sid AND kind = 'user.message' AND strpos(payload::text, '"fileId":"' || $3 || '"') > 0
    ORDER BY seq LIMIT 2
) e
WHERE s.tenant = $1 AND s.user_name = $2
ORDER BY s.updated_at DESC LIMIT 8;
