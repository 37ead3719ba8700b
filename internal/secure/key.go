// Package secure authenticates and encrypts connections with a shared key.
//
// All the cryptography is crypto/tls. The key only seeds an Ed25519 identity,
// which both ends present and demand in a mutual TLS 1.3 handshake.
package secure

import (
	"crypto/ed25519"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"math/big"
	"time"
)

const (
	secretSize = 32
	// identityLabel is HKDF's info string. It is part of the wire format.
	identityLabel = "tcpverbs identity v1"
)

// ErrWrongKey means that the two ends of a handshake hold different keys.
var ErrWrongKey = errors.New("the two ends hold different keys")

// Key is a shared secret and the identity derived from it.
type Key struct {
	secret [secretSize]byte
	public ed25519.PublicKey
	config *tls.Config
}

// Generate makes a random key.
func Generate() (*Key, error) {
	var secret [secretSize]byte
	if _, err := rand.Read(secret[:]); err != nil {
		return nil, err
	}
	return newKey(secret)
}

// Fingerprint is a short name for the key that is safe to show.
func (k *Key) Fingerprint() string {
	sum := sha256.Sum256(k.public)
	return fmt.Sprintf("%x", sum[:8])
}

// Format prints the fingerprint under every verb, so that no log holds the secret.
func (k *Key) Format(f fmt.State, _ rune) { _, _ = fmt.Fprint(f, "key ", k.Fingerprint()) }

func newKey(secret [secretSize]byte) (*Key, error) {
	seed, err := hkdf.Key(sha256.New, secret[:], nil, identityLabel, ed25519.SeedSize)
	if err != nil {
		return nil, fmt.Errorf("derive the identity: %w", err)
	}
	private := ed25519.NewKeyFromSeed(seed)
	k := &Key{secret: secret, public: ed25519.PublicKey(private[ed25519.SeedSize:])}

	// TLS needs a certificate to carry the public key. Nothing else in it is read.
	template := &x509.Certificate{
		SerialNumber: big.NewInt(1),
		Subject:      pkix.Name{CommonName: "tcpverbs"},
		NotBefore:    time.Unix(0, 0),
		NotAfter:     time.Date(9999, time.December, 31, 23, 59, 59, 0, time.UTC),
	}
	cert, err := x509.CreateCertificate(rand.Reader, template, template, k.public, private)
	if err != nil {
		return nil, fmt.Errorf("derive the identity: %w", err)
	}
	k.config = &tls.Config{
		MinVersion:                  tls.VersionTLS13,
		Certificates:                []tls.Certificate{{Certificate: [][]byte{cert}, PrivateKey: private}},
		ClientAuth:                  tls.RequireAnyClientCert,
		InsecureSkipVerify:          true, // VerifyConnection pins the public key instead
		VerifyConnection:            k.verify,
		SessionTicketsDisabled:      true,
		DynamicRecordSizingDisabled: true,
	}
	return k, nil
}

// verify checks whose certificate it is. TLS itself checks that the peer holds
// the private half.
func (k *Key) verify(state tls.ConnectionState) error {
	if len(state.PeerCertificates) == 0 || !k.public.Equal(state.PeerCertificates[0].PublicKey) {
		return ErrWrongKey
	}
	return nil
}
