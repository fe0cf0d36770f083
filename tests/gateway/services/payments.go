// A payment service that knows nothing of Semel. It notes each run in a file before it answers.
package main

import (
	"crypto/rand"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"time"
)

func main() {
	ledger, err := os.OpenFile(os.Args[2], os.O_APPEND|os.O_CREATE|os.O_WRONLY, 0o644)
	if err != nil {
		log.Fatal(err)
	}
	pay := func(w http.ResponseWriter, r *http.Request) {
		order, err := io.ReadAll(r.Body)
		if err != nil {
			return
		}
		fmt.Fprintf(ledger, "%s\n", order)
		receipt := make([]byte, 64)
		rand.Read(receipt)
		time.Sleep(time.Duration(receipt[0]%40) * time.Millisecond)
		w.Header().Set("X-Charge", fmt.Sprintf("%x", receipt[:8]))
		w.WriteHeader(http.StatusCreated)
		fmt.Fprintf(w, "go %s %s", order, receipt)
	}
	log.Fatal(http.ListenAndServe("127.0.0.1:"+os.Args[1], http.HandlerFunc(pay)))
}
